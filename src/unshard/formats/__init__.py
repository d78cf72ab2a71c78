"""A module or folder per format, with its reader, its writer and the record that `registry` lists."""
