"""The parts of the gateway and of an allowlist that need no daemon."""

import base64
import gzip
import os
from compression import zstd

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsuled.gateway.decoding import PIECE_BYTES, decoder_for
from capsuled.gateway.filling import Filler, Replacer
from capsuled.gateway.queries import read_question
from capsuled.gateway.requests import Rewriter, Unfit
from capsuled.images.sources import package_sources
from capsuled.linux.descriptors import closing, memfd_create
from capsuled.network.allowlist import Allowlist, Destination, is_public, looks_private
from capsuled.network.name_table import MOST_NAMES, NameTable

few_letters = st.text("ab", max_size=6).map(str.encode)


@given(few_letters.filter(len), st.lists(few_letters))
def test_a_stream_is_replaced_as_the_whole_would_be(old, pieces):
    replacer = Replacer(old, b"X")
    result = b"".join(replacer.feed(piece, is_last=False) for piece in pieces) + replacer.feed(b"", is_last=True)
    assert result == b"".join(pieces).replace(old, b"X")


@given(st.binary(max_size=9), st.binary(max_size=9))
def test_a_value_is_found_in_base64_wherever_it_starts(before, after):
    filler = Filler()
    filler.set(b"the-placeholder", value := b"0123456789abcdef")
    encoded = base64.b64encode(before + value + after)
    assert encoded[(len(before) + 3) // 3 * 4 :][:12] not in filler.scrubber().whole(encoded)


@pytest.mark.parametrize(("coding", "compress"), [(b"gzip", gzip.compress), (b"zstd", zstd.compress)])
@pytest.mark.parametrize("step", [7, 10**6])
def test_a_compressed_body_comes_out_whole_and_in_small_pieces(coding, compress, step):
    packed = compress(bytes(3 * PIECE_BYTES)) + compress(b"more")
    decode = decoder_for([coding])
    pieces = [piece for start in range(0, len(packed), step) for piece in decode(packed[start : start + step])]
    assert b"".join(pieces) == bytes(3 * PIECE_BYTES) + b"more" and max(map(len, pieces)) <= PIECE_BYTES


@given(st.binary(max_size=40))
def test_any_bytes_are_a_question_or_none(tail):
    assert isinstance(read_question(b"\0\1\0\0\0\1" + bytes(6) + tail), str | None)


def test_an_address_stands_for_one_name_also_for_the_next_daemon():
    with closing(memfd_create("names")) as fd:
        table = NameTable(fd)
        addresses = [table.address_of(f"n{number}.test") for number in range(MOST_NAMES + 5)]
        for each in (table, NameTable(fd)):
            assert [each.name_of(addresses[number]) for number in (4, 5, -1)] == [
                None,
                "n5.test",
                f"n{MOST_NAMES + 4}.test",
            ]
        assert NameTable(fd).address_of("n0.test") not in addresses and os.fstat(fd).st_size < 5_000_000


def test_what_entries_match():
    allowlist = Allowlist(["*.example.com", "bücher.example:8080", "[0:0::1]:81"])
    names = [("a.b.example.com", 443), ("example.com", 443), ("aexample.com", 443), ("a.example.com", 22)]
    names += [("xn--bcher-kva.example", 8080), ("::1", 81)]
    assert [allowlist.permits(Destination(*name), True) for name in names] == [True, False, False, False, True, True]
    assert not allowlist.permits(Destination("a.example.com", 80), False)
    private = ["127.0.0.1", "10.1.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "::1", "::ffff:10.0.0.1", "fe80::1%lo"]
    private += ["fc00::1", "64:ff9b::7f00:1", "224.0.0.1", "198.18.0.2", "100.96.0.1"]
    assert not any(map(is_public, private)) and is_public("93.184.216.34")
    assert all(map(looks_private, ["wiki", "wiki.corp", "a.internal", "0x7f.1", "10.0.0.1"]))
    assert not looks_private("example.com")


def test_a_fetched_list_of_mirrors_opens_public_hosts_to_installs():
    assert package_sources(["metalink=https://lists.test/m?repo=$releasever"]) == ["*", "lists.test:443"]
    assert package_sources(["#mirrorlist=https://lists.test/", "deb mirror+file:/etc/apt/mirrors/a.list s main"]) == []


@pytest.mark.parametrize("padding", [b"said ", b"x" * 999])
def test_where_a_piece_ends_tells_nothing_of_the_value(padding):
    filler = Filler()
    filler.set(b"the-placeholder", b"sk-Zq81abcdef")
    assert len({len(filler.scrubber().feed(padding + guess)) for guess in (b"sk-Z", b"sk-Y", b"abcd")}) == 1
    assert filler.scrubber().feed(padding + b"\n") == padding + b"\n"


def test_a_request_means_the_same_to_a_proxy_and_its_login_never_comes_back():
    filler = Filler()
    fields = {"host": "api.test", "port": 80, "proxy_headers": {"Proxy-Authorization": "Basic bWU6cGFzcw=="}}
    rewrite = Rewriter(fields, filler)
    headers = [("Host", "other"), ("Content-Length", "1"), ("Transfer-Encoding", "chunked"), ("Connection", "Host")]
    request = rewrite(h11.Request(method="POST", target="@other/", headers=headers))
    assert request.target == b"http://api.test/@other/"
    assert [name for name, _ in request.headers] == [b"host", b"transfer-encoding", b"proxy-authorization"]
    assert filler.scrubber().whole(b"bWU6cGFzcw== bWU6cGFzcw%3D%3D") == b"hidden hidden"
    with pytest.raises(Unfit):
        rewrite(h11.Request(method="TRACE", target="/", headers=headers[:1]))
