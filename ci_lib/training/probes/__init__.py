"""What runs inside a process that trains. Only this folder imports torch."""
