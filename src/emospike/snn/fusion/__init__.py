"""Read a BindsNET network into a plan, and run it as one kernel. BindsNET's step loop defines what is correct."""
