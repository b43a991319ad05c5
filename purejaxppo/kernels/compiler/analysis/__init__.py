"""From a traced function to a plan: which axes hold rows, and what runs inside the kernel."""
