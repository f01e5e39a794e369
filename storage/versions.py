"""What a reader must know of the schema before it looks at a table."""

SCHEMA_VERSION = "0003"
KNOWN_VERSIONS = ("0001", "0002", SCHEMA_VERSION)  # All can be read and written, but for what a later one added.
VERSION_TABLE = "cinn_ray_version"
DROPPED = 0  # The ABI of a kernel whose binary was dropped as damaged. It keeps the schedule, to be built again.
