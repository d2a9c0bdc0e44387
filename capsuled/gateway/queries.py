"""Reading capsules' name queries, and writing the answers that the daemon has chosen."""

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdatatype
import dns.rrset

# Members of a private network come and go.
TTL_SECONDS = 5
PLAIN_UDP_BYTES = 512
TCP_BYTES = 65535


def load_record_types() -> None:
    """Import now what dnspython would import on first use."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]


def read_question(query: bytes) -> str | None:
    """Return the name that a query asks about, or None if these bytes are no such query."""
    try:
        message = dns.message.from_wire(query)
    except dns.exception.DNSException:
        return None
    if message.flags & dns.flags.QR or message.opcode() != dns.opcode.QUERY or len(message.question) != 1:
        return None
    return message.question[0].name.to_text(omit_final_dot=True).lower()


def write_answer(query: bytes, addresses: list[str] | None, *, over_tcp: bool) -> bytes:
    """Answer a query with these IPv4 addresses, or with None that there is no such name."""
    message = dns.message.from_wire(query)
    (question,) = message.question
    answer = dns.message.make_response(message, recursion_available=True)
    if addresses is None:
        answer.set_rcode(dns.rcode.NXDOMAIN)
    elif question.rdtype == dns.rdatatype.A:
        answer.answer.append(dns.rrset.from_text_list(question.name, TTL_SECONDS, "IN", "A", addresses))
    room = TCP_BYTES if over_tcp else max(PLAIN_UDP_BYTES, message.payload)
    return answer.to_wire(max_size=room, prefer_truncation=True)
