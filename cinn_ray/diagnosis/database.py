"""The kernel database."""

import shlex

from cinn_ray.diagnosis.finding import Finding
from cinn_ray.storage.access import count_kernels, obstacle_to_writing
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.versions import SCHEMA_VERSION
from cinn_ray.units import counted


def check_database(location: Location) -> Finding:
    database = Database(location)
    version, obstacle = database.version(), obstacle_to_writing(database, location)
    if version is None:
        if obstacle:
            found = f"There is no kernel database at {database}, and none can be created: {obstacle}."
            return Finding("failed", found, "Allow that, or name another with --db or $CINN_RAY_DB.")
        return Finding("ok", f"There is no kernel database at {database} yet. The first warm can create it.")
    found, fixes = f"{database} has schema {version} and {counted(count_kernels(database), 'kernel')}", []
    if obstacle:
        found += f", and can only be read: {obstacle}."
        fixes.append("That is enough to serve. To warm, allow writing or name another with --db.")
    else:
        found += ", and can be written."
    if not database.is_current:
        found += f" This release's schema is {SCHEMA_VERSION}."
        command = f"cinn-ray db upgrade --db {shlex.quote(str(database))}"
        fixes.append(f"Update cinn-ray wherever the database is used, and then run: {command}")
    return Finding("warning" if fixes else "ok", found, " ".join(fixes) or None)
