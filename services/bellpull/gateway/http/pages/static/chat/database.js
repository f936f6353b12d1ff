// The records in IndexedDB, whose version is the format's.

import { KINDS, noRecords, VERSION } from "./records.js";

/** @import { Records } from "./records.js" */

/**
 * It fails with a VersionError, and changes nothing, if a newer page has been here.
 * @param {string} name
 * @param {number} version
 * @param {(database: IDBDatabase) => void} create
 * @returns {Promise<IDBDatabase>}
 */
export function opened(name, version, create) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(name, version);
    opening.onupgradeneeded = () => create(opening.result);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
}

export function openDatabase() {
  return opened("bellpull", VERSION, (database) => {
    for (const kind of KINDS) {
      const store = database.createObjectStore(kind, { keyPath: "id" });
      if (kind !== "chats") store.createIndex("chat", "chat");
    }
  });
}

/** @param {IDBTransaction} transaction */
export function ended(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * @param {IDBDatabase} database
 * @param {string} [chat] Only this one's.
 */
export async function read(database, chat, kinds = KINDS) {
  const transaction = database.transaction(kinds);
  const records = noRecords();
  for (const kind of kinds) {
    const store = transaction.objectStore(kind);
    const reading = (kind === "chats" ? store : store.index("chat")).getAll(chat);
    reading.onsuccess = () => {
      records[kind] = reading.result;
    };
  }
  await ended(transaction);
  return records;
}

/**
 * @param {IDBDatabase} database
 * @param {Records} records
 * @param {"put" | "delete"} action
 */
export async function write(database, records, action) {
  const transaction = database.transaction(KINDS, "readwrite");
  for (const kind of KINDS) {
    const store = transaction.objectStore(kind);
    for (const record of records[kind]) {
      if (action === "put") store.put(record);
      else store.delete(record.id);
    }
  }
  transaction.commit(); // so that it goes through even if the page is closing
  await ended(transaction);
}
