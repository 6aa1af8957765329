"""One folder a guard: the claims that its options make, and the Lua that takes them."""
