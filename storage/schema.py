"""The tables as this release uses them. A change needs a migration, and that may only add."""

import sqlalchemy as sa

from cinn_ray.storage.raw_sql import storable


class _AnyText(sa.TypeDecorator[str]):
    """A column for text from compilers and file names, which escapes what cannot be stored."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and storable(value)


metadata = sa.MetaData()
_DIGEST = sa.String(64)
_TARGET = sa.Text().with_variant(sa.String(64), "sqlite")  # SQLite ignores the length.
_SYSTEM = sa.Text().with_variant(sa.String(32), "sqlite")

# The FusionInfo record of each group and leaf.
groups = sa.Table(
    "fusion_groups",
    metadata,
    sa.Column("fusion_hash", _DIGEST, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
    sa.Column("summary", sa.Text, nullable=False),
    # The migration also sets PostgreSQL's operator class. Naming it here would make every load import that dialect.
    sa.Index("ix_fusion_groups_summary", "summary"),
)

# Machine code and its source, by the SHA-256 of the code.
binaries = sa.Table(
    "binaries",
    metadata,
    sa.Column("hash", _DIGEST, primary_key=True),
    sa.Column("code", sa.LargeBinary, nullable=False),
    sa.Column("source", _AnyText, nullable=False),
)

# The schedule and binary that were chosen for each bucket of a group.
kernels = sa.Table(
    "kernels",
    metadata,
    sa.Column("fusion_hash", _DIGEST, sa.ForeignKey(groups.c.fusion_hash), primary_key=True),
    sa.Column("target", _TARGET, primary_key=True),
    sa.Column("bucket", sa.String(255), primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("system", _SYSTEM, primary_key=True),  # It holds the OS and the hardware, as `records.System` does.
    sa.Column("abi", sa.Integer, nullable=False),  # A repair or a failed check sets it to `DROPPED_ABI`.
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("schedule", sa.JSON, nullable=False),
    sa.Column("binary_hash", _DIGEST, sa.ForeignKey(binaries.c.hash), nullable=False, index=True),
    sa.Column("trial_budget", sa.Integer, nullable=False),  # The search of its group was given this many trials.
    # The next five hold a `records.Timing`, and are null for a kernel that was not timed.
    sa.Column("time_us", sa.Double),
    sa.Column("default_time_us", sa.Double),
    sa.Column("points", sa.JSON(none_as_null=True)),
    sa.Column("threads", sa.Integer),
    sa.Column("device", _AnyText),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()),
    # These three say where the row came from. Schema 0003 lacks them, and a kernel that `load` compiled has no job.
    sa.Column("job", sa.Text),
    sa.Column("host", _AnyText),
    sa.Column("compiler", _AnyText),
    # This covers all that a listing filters on, so that finding a page never reads the table.
    sa.Index(
        "ix_kernels_listing",
        "fusion_hash",
        "abi",
        "target",
        "status",
        "pinned",
        "time_us",
        "default_time_us",
        "created_at",
    ),
)

# The verdict on each binary. One with no row here is from schema 0003, which has neither this table nor the next.
checks = sa.Table(
    "checks",
    metadata,
    sa.Column("fusion_hash", _DIGEST, primary_key=True),
    sa.Column("binary_hash", _DIGEST, primary_key=True),
    sa.Column("outcome", sa.String(16), nullable=False),
    sa.Column("detail", _AnyText, nullable=False),
)

# The calls that a group's unchecked kernels must pass before they are served.
probes = sa.Table(
    "probes",
    metadata,
    sa.Column("fusion_hash", _DIGEST, primary_key=True),
    sa.Column("checksum", _DIGEST, nullable=False),
    sa.Column("cases", sa.LargeBinary, nullable=False),
)

# The outcome of each candidate that a search tried.
trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("fusion_hash", _DIGEST, sa.ForeignKey(groups.c.fusion_hash), nullable=False, index=True),
    sa.Column("target", _TARGET, nullable=False),
    sa.Column("bucket", sa.String(255), nullable=False),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.Column("schedule", sa.JSON, nullable=False),
    sa.Column("outcome", sa.String(16), nullable=False),
    sa.Column("time_us", sa.Double),
    sa.Column("detail", _AnyText, nullable=False),
    sa.Column("hardware", sa.Text, nullable=False, server_default=""),
)

# A model's plan, for each compiler revision. A model is its graph and the constants that planning read.
plans = sa.Table(
    "plans",
    metadata,
    sa.Column("graph_hash", _DIGEST, primary_key=True),
    sa.Column("constants_hash", _DIGEST, primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("model", _AnyText, nullable=False),
    sa.Column("constants", sa.JSON, nullable=False),
    sa.Column("plan", sa.Text, nullable=False),
    sa.Column("checksum", _DIGEST, nullable=False),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),  # This is when it was last warmed.
)

# The file names that a model was warmed under.
aliases = sa.Table(
    "aliases",
    metadata,
    sa.Column("graph_hash", _DIGEST, primary_key=True),
    sa.Column("constants_hash", _DIGEST, primary_key=True),
    sa.Column("model", _AnyText, primary_key=True),
)

# The shapes at which a model ran untuned.
misses = sa.Table(
    "misses",
    metadata,
    sa.Column("graph_hash", _DIGEST, primary_key=True),
    sa.Column("constants_hash", _DIGEST, primary_key=True),
    sa.Column("target", sa.Text, primary_key=True),
    sa.Column("dims", sa.Text, primary_key=True),  # This JSON gives each of the model's dims a size.
    sa.Column("calls", sa.BigInteger, nullable=False),
    sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
)

# Each processor's native launcher. The table keeps the name that it was released with.
runners = sa.Table(
    "runners",
    metadata,
    sa.Column("machine", sa.String(32), primary_key=True),
    sa.Column("system", sa.String(32), primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("abi", sa.Integer, nullable=False),
    sa.Column("binary_hash", _DIGEST, sa.ForeignKey(binaries.c.hash), nullable=False),
)

# Ed25519 signatures of `formats/statements.py`'s statements. All is in the key, so a false one displaces no true one.
signatures = sa.Table(
    "signatures",
    metadata,
    sa.Column("owner", _DIGEST, primary_key=True),
    sa.Column("subject", _DIGEST, primary_key=True),
    sa.Column("signer", sa.String(64), primary_key=True),  # The public key and the signature are in hex.
    sa.Column("signature", sa.String(128), primary_key=True),
)

# Which job is building which group.
leases = sa.Table(
    "leases",
    metadata,
    sa.Column("fusion_hash", _DIGEST, primary_key=True),  # The group need not be stored yet.
    sa.Column("target", sa.Text, primary_key=True),
    sa.Column("hardware", sa.Text, primary_key=True),
    sa.Column("owner", sa.String(32), nullable=False),  # This is a job, and the next three its `processes.Process`.
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("pid", sa.Integer, nullable=False),
    sa.Column("started", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),  # It is in seconds since 1970, on the database's clock.
)

# Each job that had work to do or was submitted, with its progress and its outcome.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("kind", sa.String(16), nullable=False),  # It is warm, submit, watch or round.
    sa.Column("started_by", _AnyText, nullable=False),
    sa.Column("host", _AnyText, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("settings", sa.JSON, nullable=False),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),  # This is its last heartbeat, or its end.
    sa.Column("expires_at", sa.Double, nullable=False),  # A job that is still running at this time counts as lost.
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("done", sa.Integer, nullable=False),
    sa.Column("total", sa.Integer, nullable=False),
    sa.Column("failed", sa.Integer, nullable=False),
    sa.Column("trials", sa.Integer, nullable=False),
    sa.Column("seconds_left", sa.Double),
    sa.Column("failures", sa.JSON, nullable=False),
    sa.Column("summary", sa.JSON(none_as_null=True)),
)
