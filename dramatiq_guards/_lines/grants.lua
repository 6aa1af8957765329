-- Starting a message, and handing a waiter to a thread. The store keeps a waiter, under a lease, until the thread
-- acknowledges it.
local claims = require('claims')
local groups = require('groups')
local leases = require('leases')
local lines = require('lines')
local obstacles = require('obstacles')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')
local turns = require('turns')
local waiters = require('waiters')

local grants = {}

-- What a start costs its tenant. A free message still takes a place under a limit that counts starts.
local function cost_of(claim)
  local cost = 0
  for _, rule in ipairs(claim.rules or {}) do
    if rule.weighted then cost = math.max(cost, rule.cost) end
  end
  return cost > 0 and cost or 1
end

-- Takes the claims, and charges the tenant's turn at each but those that it has `won` and paid for already.
function grants.take(waiter, needs, token, won, warm_up)
  for _, claim in ipairs(needs.claims) do
    if not won[claim.key] and turns.charge(claim.key, ranks.priority_at(claim.key, needs), needs, cost_of(claim)) then
      groups.after_turn(claim.key, waiter, needs)
    end
  end
  local run = {token = token, time_limit = needs.time_limit, tenant = needs.tenant, warm_up = warm_up}
  run.message, run.actor = waiter.id, needs.actor
  local grant = claims.take(needs.claims, run)
  waiter.grant = {receipts = grant.receipts}
  return grant
end

-- With `in_turn`, nothing holds the waiter back, and it takes its claims. Otherwise the thread asks for them like
-- a newcomer, as it does if a quota is spent whose policy is not to wait.
function grants.hand_out(waiter, token, in_turn)
  local had_place = waiter.state ~= 'asleep'
  local needs = waiters.withdraw(waiter, records.needs_of(waiter).ordered)
  local grant = in_turn and not obstacles.is_refused(waiter, needs) and grants.take(waiter, needs, token, {})
  waiter.state, waiter.lease = 'taken', leases.new(request.now, needs.time_limit)
  waiter.lease.token = token
  redis.call('HSET', waiters.TAKEN, token, waiter.name)
  timers.advance(needs.address, timers.WAITER .. waiter.name, waiter.lease.ends)
  had_place = had_place or needs.ordered
  return {
    token = token,
    id = waiter.id,
    origin = waiter.origin,
    copied = waiter.copied,
    free = waiter.free,
    lapses = waiter.lapses,
    ticket = had_place and waiter.ticket or nil,
    waited = had_place and ranks.waited_since(waiter.ticket) or nil,
    first_waited = waiter.first_waited or request.now - ranks.waited_since(waiter.ticket),
    needs = grant and waiter.needs or nil,
    grant = grant or {now = request.now},
  }
end

-- Gives back what a taken waiter was granted, because its actor has not run. Returns those keys, as a set.
function grants.undo(waiter)
  local keys = {}
  for _, claim in ipairs(waiter.grant and records.needs_of(waiter).claims or {}) do
    for index, rule in ipairs(claim.rules or {}) do
      require('rate').refund(claim.key, rule, rule.cost, waiter.grant.receipts[claim.key][index])
    end
    if claim.kind ~= 'rate' then require('holders').remove(claim.key, waiter.lease.token) end
    lines.wake(claim.key)
    keys[claim.key] = true
  end
  records.edit(waiter).grant = nil
  return keys
end

function grants.acknowledge(done)
  -- The waiter may be back in line because its lease lapsed, or gone with the store's data.
  local waiter = waiters.find(done)
  local is_ours = waiter and waiter.lease and waiter.lease.token == done.token
  if is_ours and done.unused then grants.undo(waiter) end
  if waiter then waiters.remove(waiter) end
  if done.copied then require('copies').spend(done.origin, waiter and waiter.keeper) end
end

function grants.give_back(token, is_set_aside)
  local waiter = waiters.taken_with(token)
  if not waiter then return end
  grants.undo(waiter)
  waiters.withdraw(waiter)
  if is_set_aside then waiters.give_needs(waiter, waiter.needs, true) end
  waiters.line_up(waiter)
end

return grants
