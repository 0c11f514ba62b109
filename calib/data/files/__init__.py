"""The file formats that readers, labels and fixed inputs share."""
