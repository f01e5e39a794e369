"""Looking up the plan, kernels and launcher with which a host serves a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from cinn_ray.backends.cpu.features import features_needed
from cinn_ray.backends.gpu.families import BUILT_IN, find_family
from cinn_ray.backends.gpu.library import library_version_of, spell_version
from cinn_ray.backends.target import TargetName
from cinn_ray.backends.targets import CUDA, family_name, launcher_name
from cinn_ray.compat.outdated import why_outdated
from cinn_ray.compat.plans import MATMUL, library_kernels, upgrade_plan
from cinn_ray.errors import DatabaseError, DeviceError, TrustError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.plan import Plan, fusion_hashes, kernel_steps
from cinn_ray.formats.records import StoredKernel
from cinn_ray.formats.versions import LAUNCHER_ABI
from cinn_ray.kernel_lookup.probing import Prober
from cinn_ray.runtime.host import Host, find_host
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import (
    PlanEntry,
    find_kernels,
    find_launcher,
    has_only_untrusted_launchers,
    launcher_names,
    stored_targets,
)
from cinn_ray.storage.signatures import NO_TRUSTED_KEY, SIGN_IT
from cinn_ray.util.units import counted, some_of


@dataclass
class LookupResult:
    """What the database holds for one plan on one host: the kernels that serve it, and all that is amiss."""

    stored: Plan
    plan: Plan  # This is what the host runs. It differs from `stored` for some plans of an earlier release.
    host: Host
    kernels: dict[tuple[str, str], StoredKernel]  # It holds the best row for each hash and bucket.
    damaged: list[StoredKernel]
    missing: set[str]  # These groups have no generic kernel.
    launcher: bytes | None  # It is empty for a GPU, which needs none.
    skipped: list[tuple[StoredKernel, str]]  # The host cannot run these, for the reason given.
    wrong: list[tuple[StoredKernel, str]]  # These have just failed their first check, with the fault given.

    @property
    def groups(self) -> set[str]:
        """The hashes of the groups that need a stored kernel."""
        return {step["generic"]["fusion_hash"] for step in kernel_steps(self.plan)} - {MATMUL}

    @property
    def is_complete(self) -> bool:
        return not self.missing and self.launcher is not None

    @property
    def is_broken(self) -> bool:
        """Whether a binary that the model cannot do without is damaged."""
        return any(map(self.is_fatal, self.damaged))

    @property
    def worst_target_rank(self) -> int:
        """How far down the host's targets its worst kernel is. It is 0 if all are for the best target."""
        # A stored row's target also names the disabled passes, and that of a library's call does not.
        targets = {TargetName.parse(row.target).target for row in self.kernels.values()}
        return max(map(self.host.targets.index, targets), default=0)

    def describe_skipped(self, database: Database) -> list[str]:
        counts = Counter((row.target, reason) for row, reason in self.skipped)
        return [
            f"Of the {target} kernels in {database}, {count} cannot run here. {reason}"
            for (target, reason), count in counts.items()
        ]

    def describe_wrong(self, database: Database) -> list[str]:
        return [
            f"In {database}, a {row.target} kernel of group {row.fusion_hash[:12]} was built where it could not run, "
            f"and has failed its first check, so it is not served. {fault} Warm the model again on this hardware."
            for row, fault in {row.fusion_hash: (row, fault) for row, fault in self.wrong}.values()
        ]

    def describe_other_libraries(self, database: Database) -> list[str]:
        """Return a sentence for each version of cuBLASLt that served rows call and that this machine cannot give.

        cuBLASLt is loaded only if there is such a row.
        """
        counts = Counter(filter(None, (library_version_of(row.schedule) for row in self.kernels.values())))
        if not counts or not self.host.gpu:
            return []
        from cinn_ray.backends.cuda.cublaslt import cublaslt_in
        from cinn_ray.backends.cuda.driver import primary_context

        library = cublaslt_in(primary_context(self.host.ordinal))
        return [
            f"Of the kernels in {database}, {count} call {spell_version(version)}, and {reason}. Our own kernels run "
            "in its place, which are slower. Install that version, or warm the model again with the one that you serve."
            for version, count in counts.items()
            if (reason := library.why_not(version))
        ]

    def is_fatal(self, damaged: StoredKernel) -> bool:
        """Return whether a damaged row must stop a load, because nothing serves in its place.

        One of other hardware never does, since it cannot be rebuilt from here.
        """
        is_replaced = (damaged.fusion_hash, damaged.bucket) in self.kernels
        return not (damaged.is_dropped or is_replaced) and self.host.would_rebuild(damaged)

    def refuse_untrusted(self, database: Database) -> None:
        """Raise if code that the model cannot do without is stored, but no trusted key signed it.

        That is no miss. To compile in its place would hide a wrong key or a forged row behind a slow start.
        """
        rows = (row for row in self.damaged if row.is_untrusted and row.bucket == GENERIC)
        groups = sorted({row.fusion_hash for row in rows} & self.missing)
        refused = [f"the kernel of group {name[:12]}" for name in groups]
        if self.launcher is None and has_only_untrusted_launchers(database, launcher_name(self.host.targets[0])):
            refused.append("the launcher")
        if refused:
            raise TrustError(f"{database} is refused, since {NO_TRUSTED_KEY} signed {some_of(refused)}. {SIGN_IT}")

    def report_faults(self, database: Database) -> None:
        """Warn of the rows that are passed over, and raise if a damaged or untrusted one is needed."""
        self.refuse_untrusted(database)
        cells = {(row.fusion_hash, row.bucket) for row in self.damaged if row.is_untrusted}
        if cells:
            warn(
                f"{database} has kernels for {counted(len(cells), 'bucket')} that {NO_TRUSTED_KEY} signed, so other "
                f"kernels run in their place. {SIGN_IT}",
                stacklevel=6,
            )
        passed_over = *self.describe_skipped(database), *self.describe_wrong(database)
        for sentence in (*passed_over, *self.describe_other_libraries(database)):
            warn(sentence, stacklevel=6)
        for row in self.damaged:
            if row.is_dropped:
                continue
            message = (
                f"The binary of group {row.fusion_hash[:12]}, bucket {row.bucket}, in {database} has been altered or "
                f"lost, so it was not loaded. Warm the model again for {row.place} to rebuild it, or drop it with "
                f"{database.hint('db verify --repair')}."
            )
            if self.is_fatal(row):
                raise DatabaseError(message)
            warn(message, stacklevel=6)


def split_outdated(
    entries: Sequence[PlanEntry], label: str, corrected_ops: Callable[[], Sequence[str]]
) -> tuple[list[Plan], list[Plan], str]:
    """Return the plans that are right, those that a later release has corrected, and what is wrong with those."""
    reasons = [why_outdated(entry.plan, entry.revision, label, corrected_ops) for entry in entries]
    right = [entry.plan for entry, reason in zip(entries, reasons, strict=True) if not reason]
    outdated = [entry.plan for entry, reason in zip(entries, reasons, strict=True) if reason]
    return right, outdated, max(reasons, default="")


def look_up_stored(
    database: Database, plans: Sequence[Plan], host: Host, may_use_gpu: bool = False, prober: Prober | None = None
) -> LookupResult | None:
    """Return the first plan that has all its kernels, unless a later one has them for wider vectors.

    There can be several, since an older release may have cut the model into other groups. With `may_use_gpu`, a GPU is
    tried if the CPU lacks something.
    """
    found = None
    for plan in plans:
        result = look_up(database, plan, host, prober)
        if found is None:
            if result.is_broken or not result.missing:
                found = result
        elif not result.missing and result.worst_target_rank < found.worst_target_rank:
            found = result
        if found and (found.is_broken or host.is_gpu or not found.worst_target_rank):
            break
    # The CPU comes first, since only there does a model survive `fork`.
    if may_use_gpu and not (found and (found.is_complete or found.is_broken)):
        return _look_up_for_gpu(database, plans, host, prober) or found
    return found


def look_up(
    database: Database, stored: Plan, host: Host, prober: Prober | None = None, launcher: bytes | None = None
) -> LookupResult:
    """Return the kernels and the launcher that are stored for one plan and host.

    With a prober, a kernel that was never checked is taken only once it has passed. A model that is serving gives its
    own launcher, so that the checks run even if the database no longer has one.
    """
    plan = upgrade_plan(stored, host.is_gpu)
    rows = find_kernels(database, fusion_hashes(plan), host.stored_names)
    if launcher is None:
        launcher = b"" if host.is_gpu else find_launcher(database, launcher_name(host.targets[0]))
    candidates, wrong = [row for row in rows if row.is_intact], []
    while True:
        kernels, skipped = best_runnable(candidates, host)
        unchecked = [row for row in kernels.values() if row.probe]
        faults = prober.find_faults(unchecked, host, launcher) if prober else {}
        if not faults:
            break
        wrong += [(row, fault) for row in unchecked if (fault := faults.get((row.fusion_hash, row.binary.hash)))]
        candidates = [row for row in candidates if (row.fusion_hash, row.binary.hash) not in faults]
    kernels |= library_kernels(plan, host.targets, partial(find_launcher, database))
    groups = {step["generic"]["fusion_hash"] for step in kernel_steps(plan)}
    missing = {name for name in groups if (name, GENERIC) not in kernels}
    if missing and launcher:  # Whoever compiles a kernel replaces an earlier release's launcher.
        launcher = find_launcher(database, launcher_name(host.targets[0]), [LAUNCHER_ABI])
    damaged = [row for row in rows if not row.is_intact]
    return LookupResult(stored, plan, host, kernels, damaged, missing, launcher, skipped, wrong)


def best_runnable(
    rows: Sequence[StoredKernel], host: Host
) -> tuple[dict[tuple[str, str], StoredKernel], list[tuple[StoredKernel, str]]]:
    """Return the best row of each bucket that the host can run, and a better one that it cannot, with the reason."""
    kernels: dict[tuple[str, str], StoredKernel] = {}
    skipped: dict[tuple[str, str], tuple[StoredKernel, str]] = {}
    why_not = cache(host.why_not)  # Many buckets share a binary.
    in_use: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        if row.made_on.features and not why_not(row.binary.code):
            in_use[row.fusion_hash, row.bucket] |= features_needed(row.binary.code)
    for row in sorted(rows, key=lambda row: _rank(row, host, in_use[row.fusion_hash, row.bucket])):
        cell = row.fusion_hash, row.bucket
        if reason := why_not(row.binary.code):
            skipped[cell] = row, reason
        else:
            kernels[cell] = row
            skipped.pop(cell, None)
    # A pinned row outranks the one that was built in its place, and would be complained of for ever.
    return kernels, [(row, why) for cell, (row, why) in skipped.items() if not _is_rebuilt(row, kernels.get(cell))]


def _is_rebuilt(row: StoredKernel, served: StoredKernel | None) -> bool:
    """Return whether the row that is served in this one's place is all that warming here could give.

    That is a later revision's for the same target, or this revision's too if the row is for other instructions.
    """
    if served is None or served.target != row.target:
        return False
    return served.revision >= row.revision if features_needed(row.binary.code) else served.revision > row.revision


def _rank(row: StoredKernel, host: Host, in_use: set[str]) -> tuple[object, ...]:
    """Return the key by which the row that suits the host best sorts last.

    `in_use` has the features of the bucket's binaries that the host can run. A job that had those could choose better
    instructions, so its default outranks what was tuned without them.
    """
    width = -host.stored_names.index(row.target)
    quality = row.revision, len(row.made_on.features & in_use), row.status != "untuned", not row.is_placeholder
    # Wider vectors outweigh tuning on a CPU. A GPU's minor versions hardly differ.
    fit = (quality, width) if host.is_gpu else (width, quality)
    gain = row.timing.gain if row.timing else 0
    return row.is_pinned, fit, host.likeness(row), gain, row.hardware


def _look_up_for_gpu(
    database: Database, plans: Sequence[Plan], cpu: Host, prober: Prober | None
) -> LookupResult | None:
    """Return the lookup for a GPU of this machine that has all its kernels stored, if there is one.

    A driver is started only for a family that has something stored.
    """
    for plan in plans:
        hashes = fusion_hashes(upgrade_plan(plan, is_gpu=True)) - {MATMUL}
        stored = (it for it in stored_targets(database, hashes) if TargetName.parse(it).disabled == tuple(cpu.disabled))
        # In a plan of 0.1.0, matmuls have no kernels: only a device's stored GEMM tells of it, and CUDA needs none.
        families = set(map(family_name, stored if hashes else {CUDA, *launcher_names(database)}))
        for family in filter(find_family, sorted(families, key=lambda name: (name not in BUILT_IN, name))):
            try:
                gpu = find_host(family, cpu.ordinal, cpu.disabled)
            except DeviceError:
                continue
            found = look_up(database, plan, gpu, prober)
            if found.is_complete or found.is_broken:
                return found
            # Without a warning the CPU would serve, and nobody would know why.
            for sentence in (*found.describe_skipped(database), *found.describe_wrong(database)):
                warn(sentence, stacklevel=6)
    return None
