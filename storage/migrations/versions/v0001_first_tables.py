"""Groups, kernels, trials, plans and runners."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "fusion_groups",
        sa.Column("fusion_hash", sa.String(64), primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
    )
    op.create_table(
        "binaries",
        sa.Column("hash", sa.String(64), primary_key=True),
        sa.Column("code", sa.LargeBinary, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
    )
    op.create_table(
        "kernels",
        sa.Column("fusion_hash", sa.String(64), sa.ForeignKey("fusion_groups.fusion_hash"), primary_key=True),
        sa.Column("target", sa.String(64), primary_key=True),
        sa.Column("bucket", sa.String(255), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("system", sa.String(32), primary_key=True),
        sa.Column("abi", sa.Integer, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("schedule", sa.JSON, nullable=False),
        sa.Column("binary_hash", sa.String(64), sa.ForeignKey("binaries.hash"), nullable=False),
        sa.Column("trial_budget", sa.Integer, nullable=False),
        sa.Column("time_us", sa.Double),
        sa.Column("default_time_us", sa.Double),
        sa.Column("points", sa.JSON(none_as_null=True)),
        sa.Column("threads", sa.Integer),
        sa.Column("device", sa.Text),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "trials",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("fusion_hash", sa.String(64), sa.ForeignKey("fusion_groups.fusion_hash"), nullable=False, index=True),
        sa.Column("target", sa.String(64), nullable=False),
        sa.Column("bucket", sa.String(255), nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("schedule", sa.JSON, nullable=False),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("time_us", sa.Double),
        sa.Column("detail", sa.Text, nullable=False),
    )
    op.create_table(
        "plans",
        sa.Column("graph_hash", sa.String(64), primary_key=True),
        sa.Column("constants_hash", sa.String(64), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("format", sa.Integer, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("constants", sa.JSON, nullable=False),
        sa.Column("plan", sa.Text, nullable=False),
        sa.Column("checksum", sa.String(64), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "runners",
        sa.Column("machine", sa.String(32), primary_key=True),
        sa.Column("system", sa.String(32), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("abi", sa.Integer, nullable=False),
        sa.Column("binary_hash", sa.String(64), sa.ForeignKey("binaries.hash"), nullable=False),
    )
