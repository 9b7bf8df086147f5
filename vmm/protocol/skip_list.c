#include "vmm/protocol/skip_list.h"

#include <string.h>

#include "vmm/base/memory.h"

static const struct {
    const char *name;
    const char *text;
} reasons[] = {
    [SKIP_LINK_LEADS_OUT] = {"link_leads_out",
                             "it is a link that could lead out of the returned folder"},
    [SKIP_SYMBOLIC_LINK] = {"symbolic_link", "it is a link, and only files are returned"},
    [SKIP_EMPTY_FOLDER] = {"empty_folder", "it is an empty folder, and only files are returned"},
    [SKIP_SPECIAL_FILE] = {"special_file", "it is a device, a socket or a FIFO"},
    [SKIP_GIT_DATA] = {"git_data", "it is Git's own data: return commits with 'git bundle'"},
    [SKIP_RUN_FAILED] = {"run_failed", "the run failed, so the host's file was not replaced "
                                       "(--overwrite replaces it anyway)"},
    [SKIP_NOT_COPIED] = {"not_copied",
                         "the run ended before the copy, so the host's file was not replaced"},
    [SKIP_WRITE_FAILED] = {"write_failed", "it could not be written"},
    [SKIP_LENT] = {"lent", "it was only lent to the build (--in HOST:GUEST keeps it in the image)"},
    [SKIP_CANNOT_APPLY] = {"cannot_apply", "Git could not make it: something that the patch leaves "
                                           "alone is in its way, or its path is too long"},
};

void skip_list_add(struct skip_list *list, const char *path, enum skip_reason reason)
{
    if (!list)
        return;
    if (!list->entries)
        list->entries = memory_new(SKIP_LIST_MAX, sizeof(*list->entries));
    if (list->count < SKIP_LIST_MAX)
        list->entries[list->count++] = (struct skipped_entry){text_copy(path), reason};
    else
        list->omitted++;
}

void skip_list_free(struct skip_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->entries[i].path);
    free(list->entries);
    *list = (struct skip_list){0};
}

const char *skip_reason_name(enum skip_reason reason)
{
    return reasons[reason].name;
}

const char *skip_reason_text(enum skip_reason reason)
{
    return reasons[reason].text;
}
