"""What commands and platforms share to talk to the user: errors, progress and tables."""
