"""A helper's main loop, and the tables of what it serves. It starts with the launcher's privileges.

The modules that are imported at the top are loaded once, in the launcher, so that the common requests start at once.
The others are imported on first use, since every capsule shares the launcher's memory.
"""

import os
import signal
import sys
from typing import Any, NoReturn

from ...link import build_messages as build_ops
from ...link import file_messages as file_ops
from ...link import helper_messages as ops
from ...link import layer_messages as layer_ops
from ...link import mount_messages as mount_ops
from ...link import network_messages as network_ops
from ...link import overlay_messages as overlay_ops
from ...link import system_messages as system_ops
from ...linux.process import die_with_parent
from ..disks import enter_disk
from ..identity import Identities
from ..privilege import Privilege
from ..serving import Handlers, Link, Request
from .as_capsule import entering, file_calls
from .as_root import copying, diffing, mounting, removal
from .building import placing
from .overlays import adopting, applying, reviewing, syncing


def _become_gateway(request: Request[network_ops.BecomeGateway, None]) -> None:
    """Replace this process by a new interpreter, which goes on serving the link."""
    fd = request.link.socket.fileno()
    os.set_inheritable(fd, True)
    request.reply()
    os.execv(request.fields["argv"][0], [*request.fields["argv"], str(fd)])


class HelperSession:
    """One helper's handlers, which hold all that it remembers between requests."""

    def __init__(self, privilege: Privilege, mapped_parts: set[str]) -> None:
        self._mapped_parts = mapped_parts
        self.handlers = Handlers()
        self._privilege = privilege
        prefix = privilege.overlay_prefix
        add = self.handlers.add
        add(file_ops.ENTER, self._enter)
        add(mount_ops.MAKE_VOLUME, lambda request: mounting.make_volume(request, prefix))
        add(mount_ops.MAKE_TMPFS, mounting.make_tmpfs)
        add(mount_ops.BUILD_MOUNT, lambda request: mounting.build(request, privilege))
        add(overlay_ops.DIFF, lambda request: diffing.diff(request, prefix))
        add(layer_ops.WRITE_LAYER, lambda request: copying.write_layer(request, prefix))
        add(layer_ops.COPY_OVERLAY, copying.copy_overlay)
        add(ops.DELETE_FOLDERS, removal.remove)
        add(network_ops.BECOME_GATEWAY, _become_gateway)
        session = syncing.Syncing(prefix)
        add(overlay_ops.INSPECT, syncing.inspect)
        add(overlay_ops.FILL, session.fill)
        add(overlay_ops.SCAN_HOST, session.scan_host)
        add(overlay_ops.BRING_IN, session.bring_in)
        add(overlay_ops.REVIEW, lambda request: reviewing.review(request, prefix))
        add(overlay_ops.APPLY, lambda request: applying.apply(request, prefix))
        add(overlay_ops.RECOVER_APPLY, lambda request: applying.recover_apply(request, prefix))
        add(overlay_ops.ADOPT, lambda request: adopting.adopt(request, prefix))

    def handle(self, request: Request[ops.OnDisks, Any]) -> None:
        """Mount the disks that a request names, and run its handler."""
        for folder, size in request.fields.get("disks", ()):
            enter_disk(folder, size)
        if request.op not in self.handlers.by_name:
            self.load_group(request.op.partition(".")[0])
        self.handlers.find(request.op)(request)

    def load_group(self, group: str) -> None:
        """Import and add the handlers of the ops whose names begin with `group` and a dot."""
        prefix = self._privilege.overlay_prefix
        add = self.handlers.add
        match group:
            case "checkpoints":
                from .checkpoints import serving

                serving.StoreRequests(self.handlers, prefix)
            case "digesting":
                from .as_root import digesting

                add(ops.DIGEST, digesting.Digester().advance)
            case "exporting":
                from .building import exporting

                add(build_ops.EXPORT, lambda request: exporting.export(request, prefix))
            case "fetching":
                from .building import fetching

                add(build_ops.FETCH, fetching.fetch)
            case "reading":
                from .building import reading

                tree = reading.TreeReader()
                add(build_ops.OPEN_CONTEXT, tree.open_context)
                add(build_ops.OPEN_LAYERS, lambda request: tree.open_layers(request, self._privilege))
                add(build_ops.READ_SELECTION, tree.read)
            case "step_layers":
                from .building import step_layers

                add(build_ops.FIND_MISSING, lambda request: step_layers.find_missing(request, prefix))
                add(build_ops.SEAL, lambda request: step_layers.seal(request, prefix))
                add(build_ops.MEASURE_LAYER, step_layers.measure)
            case "step_mounts":
                from .building import step_mounts

                add(build_ops.BUILD_STEP_MOUNT, lambda request: step_mounts.build(request, self._privilege))
            case "host_layer":
                from .as_root import host_layer

                add(layer_ops.BUILD_HOST_LAYER, host_layer.build)
            case "layers":
                from .as_root import layers

                add(layer_ops.MARK_FOLDERS, lambda request: layers.mark_folders(request, prefix))
                add(layer_ops.FIND_IMAGE_USER, lambda request: layers.find_user(request, prefix))
                add(layer_ops.MAKE_RUNTIME_LAYER, lambda request: layers.make_runtime_layer(request, prefix))
                add(layer_ops.RESTORE_FOLDERS, lambda request: layers.restore_folders(request, prefix))
                add(layer_ops.HASH_LAYER, layers.measure)
                add(layer_ops.PUBLISH, layers.publish)
            case "package_lists":
                from .as_root import package_lists

                add(layer_ops.READ_PACKAGE_LISTS, lambda request: package_lists.read(request, prefix))
            case "pasta":
                from .as_capsule import pasta

                add(mount_ops.START_PASTA, lambda request: pasta.start(request, self._privilege))
            case "patching":
                from .overlays import patching

                add(overlay_ops.WRITE_PATCH, lambda request: patching.write_patch(request, prefix))
            case "sources":
                from .as_caller import sources

                reader = sources.SourceReader()
                add(layer_ops.OPEN_SOURCE, reader.open)
                add(layer_ops.COPY_LAYER, reader.copy_layer)
            case "system_folders":
                from .as_root import system_folders

                add(system_ops.WATCH_FOLDERS, system_folders.watch)
                add(system_ops.REMOUNT_PARTS, lambda request: system_folders.remount(request, self._mapped_parts))
            case "unpacking":
                from .as_capsule import unpacking

                add(layer_ops.UNPACK_LAYER, unpacking.unpack)
            case "usage":
                from .as_root import usage

                add(ops.MEASURE, usage.Measurer().measure)
                add(ops.SET_OOM_SCORES, usage.set_oom_scores)
            case "wiring":
                from .as_root import wiring

                wiring.Wirer(self.handlers)

    def _enter(self, request: Request[file_ops.Enter, None]) -> None:
        """Move into a capsule. Its handlers are added only then, so none can ever run on the host's files."""
        # Nothing can be imported afterwards.
        from .as_capsule import users  # noqa: F401

        self.handlers = capsule_handlers(entering.enter(request))
        request.reply()


def capsule_handlers(identities: Identities) -> Handlers:
    """Build the table of a helper that has entered a capsule."""
    from .as_capsule import users

    handlers = Handlers()
    add = handlers.add
    as_user = entering.AsUser(identities)
    add(file_ops.READ, as_user(file_calls.read))
    add(file_ops.WRITE, as_user(file_calls.write))
    add(file_ops.STAT, as_user(file_calls.status))
    add(file_ops.LIST, as_user(file_calls.FolderLister().list_page))
    add(file_ops.MKDIR, as_user(file_calls.mkdir))
    add(file_ops.REMOVE, as_user(file_calls.remove))
    add(file_ops.MOVE, as_user(file_calls.move))
    add(file_ops.SYMLINK, as_user(file_calls.symlink))
    add(file_ops.UPLOAD, as_user(file_calls.upload))
    add(file_ops.DOWNLOAD, as_user(file_calls.download))
    add(file_ops.WRITE_STREAM, as_user(file_calls.write_stream))
    add(build_ops.PLACE, lambda request: placing.place(request, identities.ids))
    add(file_ops.ADD_USER, users.add)
    add(file_ops.FIND_UID, lambda request: users.find(request, identities))
    add(file_ops.REMOVE_USER, users.remove)
    return handlers


def serve_helper(fd: int, privilege: Privilege, mapped_parts: set[str]) -> NoReturn:
    """Serve requests until the daemon closes the link, and then exit."""
    try:
        die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        link = Link(fd)
        session = HelperSession(privilege, mapped_parts)
        while request := link.receive():
            request.serve(session.handle)
    except BaseException:
        # Unlike `traceback`, this still prints once imports are forbidden.
        sys.__excepthook__(*sys.exc_info())
    finally:
        os._exit(0)
