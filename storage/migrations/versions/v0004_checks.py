"""Add the verdicts on binaries and their probes, signatures, the history of jobs, and where each kernel came from."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_VERBATIM = {"no_parameters": True}  # A role's name may hold a percent sign.
_GRANTS = """
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = to_regclass('{}')"""
# Each new table and view gets the grants of an old one, or the upgrade would lock out the roles that serve and tune.
_GRANTED_LIKE = {"kernels": "checks, probes, signatures, jobs", "cinn_kernels": "cinn_jobs"}


def upgrade() -> None:
    _create_tables()
    for name in ("job", "host", "compiler"):
        op.add_column("kernels", sa.Column(name, sa.Text))
    connection = op.get_bind()
    is_sqlite = connection.dialect.name == "sqlite"
    _create_views(is_sqlite)
    if not is_sqlite:
        _copy_grants(connection)


def _copy_grants(connection: sa.Connection) -> None:
    for old, new in _GRANTED_LIKE.items():
        for right, role in connection.exec_driver_sql(_GRANTS.format(old)).all():
            connection.exec_driver_sql(f"GRANT {right} ON {new} TO {role}", execution_options=_VERBATIM)


def _create_tables() -> None:
    op.create_table(
        "checks",
        sa.Column("fusion_hash", sa.String(64), primary_key=True),
        sa.Column("binary_hash", sa.String(64), primary_key=True),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("detail", sa.Text, nullable=False),
    )
    op.create_table(
        "probes",
        sa.Column("fusion_hash", sa.String(64), primary_key=True),
        sa.Column("checksum", sa.String(64), nullable=False),
        sa.Column("cases", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "signatures",
        sa.Column("owner", sa.String(64), primary_key=True),
        sa.Column("subject", sa.String(64), primary_key=True),
        sa.Column("signer", sa.String(64), primary_key=True),
        sa.Column("signature", sa.String(128), primary_key=True),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("started_by", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("done", sa.Integer, nullable=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("failed", sa.Integer, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("seconds_left", sa.Double),
        sa.Column("failures", sa.JSON, nullable=False),
        sa.Column("summary", sa.JSON(none_as_null=True)),
    )


def _create_views(is_sqlite: bool) -> None:
    slash = "instr(system || '/', '/')" if is_sqlite else "strpos(system || '/', '/')"
    now = "(julianday('now') - 2440587.5) * 86400" if is_sqlite else "extract(epoch FROM clock_timestamp())"
    views = {
        "cinn_kernels": f"""
            SELECT fusion_hash, summary AS ops, target, substr(system, {slash} + 1) AS hardware, bucket, revision,
                   status, pinned, time_us, default_time_us, default_time_us / nullif(time_us, 0) AS gain,
                   CAST(schedule AS text) AS schedule, threads, device, created_at, outcome = 'passed' AS checked,
                   job, host, compiler
            FROM kernels JOIN fusion_groups USING (fusion_hash) LEFT JOIN checks USING (fusion_hash, binary_hash)
            WHERE abi > 0""",
        "cinn_misses": """
            SELECT substr(graph_hash, 1, 6) || substr(constants_hash, 1, 6) AS model_id, target, dims, calls, seen_at
            FROM misses WHERE calls > 0""",
        "cinn_jobs": f"""
            SELECT id, kind, CASE WHEN status = 'running' AND expires_at < {now} THEN 'lost' ELSE status END AS status,
                   started_by, host, version, started_at, seen_at, seconds, done, total, failed, trials,
                   CASE WHEN expires_at >= {now} THEN seconds_left END AS seconds_left,
                   CAST(settings AS text) AS settings, CAST(failures AS text) AS failures,
                   CAST(summary AS text) AS summary
            FROM jobs""",
    }
    for name, query in views.items():
        if is_sqlite:
            op.execute(f"DROP VIEW IF EXISTS {name}")
        # Unlike a new view, one that is replaced keeps its grants.
        op.execute(f"CREATE {'' if is_sqlite else 'OR REPLACE '}VIEW {name} AS {' '.join(query.split())}")
