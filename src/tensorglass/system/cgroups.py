"""The limits that Linux's control groups put on this process, which is how a container's limits are set.

Both versions of cgroups are read, and a machine may mix them. A group is also bound by each group above it, so the
tightest limit on the way to the root counts. `psutil` does not read cgroups, and `joblib` reads only the root.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def cpu_quota() -> float | None:
    """How many cores' worth of time the process may use, or None if no group limits that."""
    return _tightest("cpu", _quota_v1, _quota_v2)


def memory_headroom() -> float | None:
    """How many more bytes the process may take before a group's limit kills it, or None if no group has one.

    The page cache counts as free, since the kernel drops it first. Files in a tmpfs do not.
    """
    return _tightest("memory", _headroom_v1, _headroom_v2)


def _quota_v1(group: Path) -> float | None:
    quota = int((group / "cpu.cfs_quota_us").read_text())
    period = int((group / "cpu.cfs_period_us").read_text())
    return quota / period if quota > 0 else None


def _quota_v2(group: Path) -> float | None:
    quota, period = (group / "cpu.max").read_text().split()
    return None if quota == "max" else int(quota) / int(period)


def _headroom_v1(group: Path) -> float:
    limit = int((group / "memory.limit_in_bytes").read_text())  # "no limit" is a huge number
    return limit - _memory_in_use(group, "total_rss", "total_shmem")


def _headroom_v2(group: Path) -> float | None:
    limit = (group / "memory.max").read_text().strip()
    return None if limit == "max" else int(limit) - _memory_in_use(group, "anon", "shmem")


def _memory_in_use(group: Path, *kinds: str) -> int:
    counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counters.get(kind, 0)) for kind in kinds)


def _tightest(controller: str, *readers: Callable[[Path], float | None]) -> float | None:
    """The least value that any reader finds in any group that binds the process."""
    limits = []
    for group in _groups(controller):
        for read in readers:
            with suppress(OSError):  # it is of the other version, or lacks this controller
                limits.append(read(group))
    return min((limit for limit in limits if limit is not None), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's own group and of each one above it that is visible."""
    try:
        memberships = (PROCESS / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (PROCESS / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        is_v2 = not controllers
        if not (is_v2 or controller in controllers.split(",")):
            continue
        group = PurePosixPath(path)
        for root, mount_point in _cgroup_mounts(mounts, None if is_v2 else controller):
            # A container sees only its own part of the hierarchy, which begins at `root`.
            for visible in (group, *group.parents):
                if visible.is_relative_to(root):
                    yield mount_point / visible.relative_to(root)


def _cgroup_mounts(mounts: list[str], v1_controller: str | None) -> Iterator[tuple[str, Path]]:
    """The root group and the mount point of each mount of one hierarchy: that of a v1 controller, or else v2's."""
    for mount in mounts:
        place, _, filesystem = mount.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        is_v1_match = kind == "cgroup" and v1_controller in options.split(",")
        is_v2_match = kind == "cgroup2" and not v1_controller
        if is_v1_match or is_v2_match:
            root, mount_point = map(_unescaped, place.split(" ")[3:5])
            yield root, Path(mount_point)


def _unescaped(field: str) -> str:
    """A field of `mountinfo`, with the octal escapes of its spaces and backslashes decoded."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
