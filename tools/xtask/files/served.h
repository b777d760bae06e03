/* The sonames for which the loader is given Twill. install.rs and the launcher have the same. */
static const char *const served[] = {"libmpi.so.12",       "libmpich.so.12",  "libmpifort.so.12",
                                     "libmpichfort.so.12", "libmpi_abi.so.0", "libmpi_abi.so.1"};
