"""Keeps the ports of gangs apart, across every run and user on a host."""
