"""What `@oncebox.effect` needs: a function's parameters, its docstring and its declaration."""
