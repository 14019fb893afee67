"""Terminal and HTML views of run folders."""
