"""The files and data frames in which users keep predictions."""
