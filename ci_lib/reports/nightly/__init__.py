"""This package makes the report over many jobs. Nothing here touches the disk, except to load the page's template."""
