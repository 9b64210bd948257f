"""Devices: their families, names, gates and leases. Each family is a folder, and is found by being here."""
