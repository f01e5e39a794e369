"""The kernel database. The only importer of sqlalchemy."""
