"""`stoker new` and `stoker add`, which copy the example project into a project of the user's."""
