"""Runs tuning tasks on Ray. The only importer of ray."""
