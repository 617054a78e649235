/* Doubly linked lists whose links are inside their items. Windows has no <sys/queue.h>. */
#ifndef MK_BASE_LIST_H
#define MK_BASE_LIST_H

#include <stddef.h>

/* The members of a list's struct. A zeroed list is empty. */
#define MK_LIST(item) struct item *first, *last

/* The members that an item needs. It can be in one list at a time. */
#define MK_LIST_LINKS(item) struct item *previous, *next

/* Puts `item` before `follower`, or at the end if that is NULL. */
#define MK_LIST_INSERT(list, item, follower)                                                       \
    do {                                                                                           \
        (item)->next = (follower);                                                                 \
        (item)->previous = (item)->next ? (item)->next->previous : (list)->last;                   \
        *((item)->previous ? &(item)->previous->next : &(list)->first) = (item);                   \
        *((item)->next ? &(item)->next->previous : &(list)->last) = (item);                        \
    } while (0)

#define MK_LIST_APPEND(list, item) MK_LIST_INSERT(list, item, NULL)
#define MK_LIST_PREPEND(list, item) MK_LIST_INSERT(list, item, (list)->first)

#define MK_LIST_REMOVE(list, item)                                                                 \
    do {                                                                                           \
        *((item)->previous ? &(item)->previous->next : &(list)->first) = (item)->next;             \
        *((item)->next ? &(item)->next->previous : &(list)->last) = (item)->previous;              \
    } while (0)

#endif
