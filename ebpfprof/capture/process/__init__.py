"""What is mapped where, through fork, exec, dlopen and exit."""
