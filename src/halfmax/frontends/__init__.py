"""Front ends unwrap one library's arrays, allocate the result and call a back end."""
