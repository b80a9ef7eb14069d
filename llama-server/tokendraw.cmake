# Adds the target tokendraw-server to llama.cpp's own build, and changes no file of its source.
# The target links the stock server's libraries after two objects of its own. Those define all that
# sampling.cpp and server-context.cpp do, so the linker never takes the stock ones.

function(add_tokendraw_server)
    find_package(tokendraw CONFIG REQUIRED)
    set(server "${PROJECT_SOURCE_DIR}/tools/server")

    # The one patch: n_probs names its token, so that the whole row need not be listed.
    file(READ "${server}/server-context.cpp" text)
    string(REGEX REPLACE "(get_token_probabilities\\([^)]*)\\)" "\\1, result.tok)" patched "${text}")
    if(patched STREQUAL text)
        message(FATAL_ERROR "This llama.cpp is too far from the pinned one: its n_probs has moved")
    endif()
    set(context "${CMAKE_BINARY_DIR}/tokendraw/server-context.cpp")
    file(WRITE "${context}.new" "#include \"llama.h\"\n#include <vector>\n"
        "std::vector<llama_token_data> get_token_probabilities(llama_context *, int, size_t, llama_token);\n"
        "#line 1\n" "${patched}")
    configure_file("${context}.new" "${context}" COPYONLY)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${server}/server-context.cpp")

    add_executable(tokendraw-server
        "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/sampler.cpp" "${context}" "${server}/main.cpp")
    foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_OPTIONS)
        set_property(TARGET tokendraw-server
            PROPERTY ${property} "$<TARGET_PROPERTY:server-context,${property}>")
    endforeach()
    # The stock functions are compiled under a name that no header declares.
    target_compile_options(tokendraw-server PRIVATE -Wno-missing-declarations)
    target_link_libraries(tokendraw-server PRIVATE llama-server-impl tokendraw::static)
endfunction()

cmake_language(DEFER CALL add_tokendraw_server)
