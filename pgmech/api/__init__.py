"""What each command does, as one call. `import pgmech` offers the public ones."""
