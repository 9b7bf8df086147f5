/* The converter's tree under random layers, mostly for the sanitizers to watch. The end-to-end
 * tests say which tree each kind of layer gives. */
#include "tests/unit/unit.h"
#include "vmm/image/convert/rootfs.h"

static void random_path(char *path, uint64_t *seed)
{
    static const char *const parts[] = {"a/", "a/", "b/",     "b/",     "c/",           "../",
                                        "./", "/",  ".wh.a/", ".wh.b/", ".wh..wh..opq/"};

    for (uint64_t count = 1 + next_random(seed) % 4; count > 0; count--)
        path = stpcpy(path, parts[next_random(seed) % ARRAY_LEN(parts)]);
}

static int change(struct rootfs *tree, uint64_t *seed, struct error *err)
{
    static const mode_t types[] = {S_IFREG, S_IFDIR, S_IFLNK, 0};
    mode_t type = types[next_random(seed) % ARRAY_LEN(types)];
    char path[64];
    char target[64];

    random_path(path, seed);
    random_path(target, seed);
    int whiteout = rootfs_whiteout(tree, path, err);
    if (whiteout != 0)
        return whiteout;
    if (!type)
        return rootfs_link(tree, path, target, err);

    SCOPED_NODE struct node *node = node_new(type);
    if (!node)
        return -1;
    node->target = type == S_IFLNK ? strdup(target) : NULL;
    return rootfs_add(tree, path, node, err);
}

/* Checks order and parents, and counts each node's names in its `number`, up and then down. */
static void visit(const struct node *folder, bool counting)
{
    SCOPED_FREE struct name **names = node_list(folder);

    for (size_t i = 0; names[i]; i++) {
        struct node *node = names[i]->node;

        assert_true(i == 0 || strcmp(names[i - 1]->text, names[i]->text) < 0);
        assert_true(*names[i]->text && strcmp(names[i]->text, "..") != 0);
        if (counting)
            node->number++;
        else
            assert_int_equal(node->number, node->links);
        if (S_ISDIR(node->mode)) {
            assert_true(node->parent == folder && node->links == 1);
            visit(node, counting);
        }
    }
}

static void any_layers_leave_a_sound_tree(UNUSED void **state)
{
    uint64_t seed = 1;
    int applied = 0;

    for (int round = 0; round < 2000; round++) {
        SCOPED_ROOTFS struct rootfs tree;
        struct error err;

        rootfs_init(&tree);
        for (int step = 1; step <= 60; step++) {
            applied += change(&tree, &seed, &err) == 0;
            if (step % 10 == 0)
                rootfs_seal(&tree);
        }
        visit(tree.root, true);
        visit(tree.root, false);
    }
    assert_true(applied > 20000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_layers_leave_a_sound_tree)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
