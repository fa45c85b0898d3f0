"""Hosts, the mesh, and arrays and files that all hosts share."""
