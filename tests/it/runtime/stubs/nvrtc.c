/* An NVRTC of version MAJOR.MINOR, whose "cubin" is the source. */
#include <stdlib.h>
#include <string.h>

int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 3; return 0; }
int nvrtcGetSupportedArchs(int *archs) { archs[0] = 70; archs[1] = 75; archs[2] = 90; return 0; }
int nvrtcCreateProgram(char **program, const char *source) { *program = strdup(source); return 0; }
int nvrtcCompileProgram(void) { return 0; }
int nvrtcGetCUBINSize(char *program, size_t *size) { *size = strlen(program) + 1; return 0; }
int nvrtcGetCUBIN(char *program, char *cubin) { strcpy(cubin, program); return 0; }
int nvrtcDestroyProgram(char **program) { free(*program); return 0; }
