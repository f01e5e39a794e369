"""Pins, counted shapes, models' other names, the hardware of trials, and views for dashboards."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_MODEL_ID = "substr(graph_hash, 1, 6) || substr(constants_hash, 1, 6)"
# A plan's text with each hash in it, as the column `value`. A damaged plan must not break the view.
_HASHES_IN_PLANS = {
    "sqlite": "plans, json_tree(CASE WHEN json_valid(plan) THEN plan ELSE '{}' END) WHERE key = 'fusion_hash'",
    "postgresql": """plans, regexp_matches(plan, '"fusion_hash"."([0-9a-f]+)"', 'g') found, unnest(found) value""",
}


def upgrade() -> None:
    op.add_column("kernels", sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("trials", sa.Column("hardware", sa.Text, nullable=False, server_default=""))
    op.create_index("ix_kernels_binary_hash", "kernels", ["binary_hash"])
    listed = ["fusion_hash", "abi", "target", "status", "pinned", "time_us", "default_time_us", "created_at"]
    op.create_index("ix_kernels_listing", "kernels", listed)
    op.create_table(
        "aliases",
        sa.Column("graph_hash", sa.String(64), primary_key=True),
        sa.Column("constants_hash", sa.String(64), primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
    )
    op.create_table(
        "misses",
        sa.Column("graph_hash", sa.String(64), primary_key=True),
        sa.Column("constants_hash", sa.String(64), primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("dims", sa.Text, primary_key=True),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
    )
    _create_views(op.get_bind().dialect.name)


def _create_views(dialect: str) -> None:
    slash = "instr(system || '/', '/')" if dialect == "sqlite" else "strpos(system || '/', '/')"
    views = {
        "cinn_kernels": f"""
            SELECT fusion_hash, summary AS ops, target, substr(system, {slash} + 1) AS hardware, bucket, revision,
                   status, pinned, time_us, default_time_us, default_time_us / nullif(time_us, 0) AS gain,
                   CAST(schedule AS text) AS schedule, threads, device, created_at
            FROM kernels JOIN fusion_groups USING (fusion_hash) WHERE abi > 0""",
        "cinn_trials": """
            SELECT id AS position, fusion_hash, target, hardware, bucket, revision,
                   CAST(schedule AS text) AS schedule, outcome, time_us, detail
            FROM trials""",
        "cinn_models": f"""
            SELECT {_MODEL_ID} AS model_id, model, max(created_at) AS warmed_at
            FROM (SELECT graph_hash, constants_hash, model FROM plans UNION SELECT * FROM aliases) names
            JOIN (SELECT graph_hash, constants_hash, created_at FROM plans) dates USING (graph_hash, constants_hash)
            GROUP BY graph_hash, constants_hash, model""",
        "cinn_model_groups": f"""
            SELECT DISTINCT {_MODEL_ID} AS model_id, value AS fusion_hash FROM {_HASHES_IN_PLANS[dialect]}""",
        "cinn_misses": f"SELECT {_MODEL_ID} AS model_id, target, dims, calls, seen_at FROM misses",
    }
    for name, query in views.items():
        op.execute(f"CREATE VIEW {name} AS {' '.join(query.split())}")
