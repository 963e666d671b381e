"""What both halves of the library stand on: errors, the log, the machine and array libraries."""
