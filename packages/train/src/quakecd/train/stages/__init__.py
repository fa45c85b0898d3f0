"""The kinds of stage. Each gives the loop its step."""
