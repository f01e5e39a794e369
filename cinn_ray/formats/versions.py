"""The version number of each stored format. A reader accepts every one that is listed."""

RELEASE = "0.1.0"  # The nodes of a cluster get the package without its metadata, which also has this.
KERNEL_ABIS = (1, 2)  # These number cpu/native/abi.h and manifests. A row with any other cannot run.
# These number what cpu/launcher.py asks of launcher.c. From 2 on, a signal handler can end a call.
LAUNCHER_ABIS = (1, 2)
KERNEL_ABI, LAUNCHER_ABI = KERNEL_ABIS[-1], LAUNCHER_ABIS[-1]  # New rows get these.
REVISION = 5  # This numbers the code that makes kernels. It ranks rows and never rules one out.
RELEASED_REVISION = 4  # Release 0.1.0 has this one.
PLAN_FORMATS = (1, 2, 3, 4)  # compat/plans.py turns the first three into the last.
PLAN_FORMAT = PLAN_FORMATS[-1]
SCHEMA_VERSION = "0004"
KNOWN_VERSIONS = ("0003", SCHEMA_VERSION)  # These were released, oldest first. A write migrates an older one.
VERSION_TABLE = "cinn_ray_version"
# A kernel row has this ABI once its binary was dropped as damaged or wrong. It keeps its schedule, for a rebuild.
DROPPED_ABI = 0
