# Finds xxHash's header. All of it is inlined, so nothing is linked.
find_path(GX_XXHASH_HEADERS xxhash.h)
if(NOT GX_XXHASH_HEADERS)
    message(FATAL_ERROR " graphexec needs xxHash 0.8 or newer to build. Install it, then try again:\n"
                        "   apt-get install libxxhash-dev  # Debian, Ubuntu\n"
                        "   dnf install xxhash-devel       # Fedora")
endif()
