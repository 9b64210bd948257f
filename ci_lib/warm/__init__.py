"""Warm starts: processes that are forked from a parent which has done their imports.

Two rules make a fork mean what a new interpreter means.

The *base* is torch, its backend, numpy, filelock and pytest. A parent may import any of it early (`preloading`), and
keeps it out of sight until the program imports it (`hidden`). Our own tests check that this changes nothing.

Anything else is imported only as a program's own first statements, in their order (`entry`), while all that they
read is recorded (`inputs`). A *snapshot* is a parent that has stopped there. It serves only a program that begins
alike and agrees on all that was read (`snapshots`).

The core calls this package in three places. A worker calls `warm_start`, and gives pytest the plugin in
`import_watch`. The start of every interpreter calls `startup`. The supervisor keeps a `history`, asks `fork_rules`,
and takes the job's seed from `hash_seeds`.

A child's start goes from `starting` through the process's `pool` to a `parent`, whose fork becomes the `program`.
"""
