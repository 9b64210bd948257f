"""Pure decisions about races."""
