"""Takes a user from a failure to their own line, and into a debugger there.

`places` names lines from the project's root, and `tracebacks` leaves out the frames of launchers. `terminal` lends
the caller's terminal to pdb, in whichever process of a gang it stops. `editors` follows the debuggers of editors.
Both record their `stops`, during which the supervisor lets no deadline pass.

The supervisor calls `places.publish`, `terminal.publish` and `stops.Stops`. A worker gives pytest the `plugin`, and
the table of patches has the rest.
"""
