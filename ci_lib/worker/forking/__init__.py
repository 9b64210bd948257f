"""Starting processes by forking one that has done their imports."""
