"""Devices, versions, ports and launchers."""
