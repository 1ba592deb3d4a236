"""One interface to the state of any live optimizer, and the four kinds of optimizer behind it."""
