"""The passes that back ends share. Each rewrites a kernel's graph, and knows no vendor."""
