"""From specs to stored runs. Workers compute and the command writes, so they need no shared disk."""
