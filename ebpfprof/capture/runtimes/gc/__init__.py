"""How each runtime's garbage collector is observed: one module, named as the runtime is."""
