"""The Pointer Network's tasks: convex hulls, Delaunay triangulations and shortest tours of points in the plane."""
