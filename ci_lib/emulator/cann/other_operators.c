/* torch_npu describes an operator's arguments before it names the operator. The descriptions are accepted and
 * dropped, so that an operator that is not emulated is recorded by its own name. */
#include "cann.h"

static char description;

#define DESCRIBES(name) \
    void *name(void) { return &description; }
#define ACCEPTS(name) \
    int name(void) { return 0; }

DESCRIBES(aclCreateBoolArray)
DESCRIBES(aclCreateDataBuffer)
DESCRIBES(aclCreateFloatArray)
DESCRIBES(aclCreateScalarList)
DESCRIBES(aclCreateTensorDesc)
DESCRIBES(aclopCreateAttr)

ACCEPTS(aclDestroyBoolArray)
ACCEPTS(aclDestroyDataBuffer)
ACCEPTS(aclDestroyFloatArray)
ACCEPTS(aclDestroyScalarList)
ACCEPTS(aclDestroyTensorDesc)
ACCEPTS(aclSetTensorDescName)
ACCEPTS(aclSetTensorFormat)
ACCEPTS(aclSetTensorPlaceMent)
ACCEPTS(aclSetTensorShape)
ACCEPTS(aclopDestroyAttr)
ACCEPTS(aclopSetAttrBool)
ACCEPTS(aclopSetAttrDataType)
ACCEPTS(aclopSetAttrFloat)
ACCEPTS(aclopSetAttrInt)
ACCEPTS(aclopSetAttrListBool)
ACCEPTS(aclopSetAttrListFloat)
ACCEPTS(aclopSetAttrListInt)
ACCEPTS(aclopSetAttrListListInt)
ACCEPTS(aclopSetAttrString)

int aclopCompileAndExecute(const char *operator) { return not_emulated(operator); }
int aclopCompileAndExecuteV2(const char *operator) { return not_emulated(operator); }
