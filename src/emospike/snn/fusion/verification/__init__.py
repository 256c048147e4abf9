"""First-use verification: a new kernel must reproduce BindsNET's step loop before it runs on the user's state."""
