"""Checking that the kernel database can be read, and written or created."""

from cinn_ray.diagnosis.finding import Finding
from cinn_ray.storage.access import misconfiguration, obstacle_to_writing
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.stats import count_kernels
from cinn_ray.util.units import counted


def check_database(location: Location) -> Finding:
    """Report the database's schema and size. One that can only be read is a warning, since it still serves."""
    database = Database(location)
    if wrong := misconfiguration(database):
        fault, fix = wrong
        return Finding("failed", f"{database} cannot be used as it is: {fault}.", fix)
    database.check_trust()  # This raises for a bad file of trusted keys, or a signed bundle that they refuse.
    version, obstacle = database.version(), obstacle_to_writing(database, location)
    if version is None:
        if obstacle:
            found = f"There is no kernel database at {database}, and none can be created: {obstacle}."
            return Finding("failed", found, "Allow that, or name another with --db or $CINN_RAY_DB.")
        return Finding("ok", f"There is no kernel database at {database} yet. The first warm can create it.")
    found = f"{database} has schema {version} and {counted(count_kernels(database), 'kernel')}"
    if obstacle:
        fix = "That is enough to serve. To warm, allow writing or name another with --db."
        limit = "not every write would succeed" if database.is_server else "can only be read"
        return Finding("warning", f"{found}, and {limit}: {obstacle}.", fix)
    return Finding("ok", f"{found}, and can be written.")
