"""The processes that gangs are forked from, and what they should import."""
